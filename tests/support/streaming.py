"""Small models with a frozen prefix that is worth streaming."""

from micro.graph.training import LossInfo, OptimizerInfo, TrainingInfo
from support.model_builder import RELU, SAME, ModelBuilder

HEAD_ONLY = TrainingInfo(1, LossInfo("mse"), OptimizerInfo("sgd", 0.001), train_last=1)


def build_image_model(height=33):
    """Has a residual, and ends in a global mean."""
    builder = ModelBuilder()
    x = builder.add_conv(builder.add_input(height, 6, 3), 8, (3, 3), RELU, padding=SAME)
    x = builder.add_op("ADD", x, builder.add_depthwise(x, 1, (3, 3), RELU, padding=SAME))
    x = builder.add_conv(x, 6, (3, 3), RELU, padding=SAME, strides=(2, 2))
    x = builder.add_op("MEAN", x, builder.add_ints([1, 2]), keep_dims=False)
    return builder.build_model(builder.add_dense(x, 2))


def build_sequence_model():
    """A Conv1D that ends in a frozen dense layer."""
    builder = ModelBuilder()
    x = builder.add_op("EXPAND_DIMS", builder.add_input(90, 3), builder.add_ints(-3))
    x = builder.add_conv(builder.add_conv(x, 9, (1, 5), RELU, padding=SAME), 7, (1, 3), RELU)
    return builder.build_model(builder.add_dense(builder.add_dense(builder.add_reshape(x, 1, -1), 5, RELU), 2))
