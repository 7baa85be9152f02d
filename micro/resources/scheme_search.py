"""`update_scheme=auto`: the scheme with the highest estimated gain whose real plan fits the memory constraints.

A greedy knapsack proposes schemes from estimated bytes. How far back the backward pass goes costs bytes that only the
planner knows, so the search tries each first layer in turn, and compiles only proposals that beat the best so far.
"""

import math
from bisect import bisect_left
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from micro.base.errors import MicroError, require
from micro.compiler.driver import Compiler
from micro.compiler.layers import find_layers
from micro.compiler.unit import Options
from micro.compiler.untrained import find_new_head_weights, find_output_layers
from micro.graph.training import TrainingInfo
from micro.graph.update_scheme import BIAS, UpdateScheme, count_trained_channels
from micro.ir.calls import WORD
from micro.ir.network import Network
from micro.resources.constraints import MemoryConstraints
from micro.runtime.gradient_statistics import MAX_BATCH_SIZE, ParameterScores, measure_scores
from micro.runtime.samples import SampleData, Samples

FRACTIONS = (0.125, 0.25, 0.375, 0.5, 0.75, 1.0)
GAIN_EXPONENT = 0.85  # A layer's channels learn overlapping features, so each further one gains less.
BIAS_DISCOUNT = 0.25  # Biases of different layers overlap far more than weights do.
MIN_GAIN_RATIO = 1.05  # that an earlier first layer must reach, since it lengthens the backward pass
LIMIT_RATIO = 1.02  # between neighboring byte limits of the knapsack
ACTIVATION_BYTES = {"float32": 4, "mixed_float16": 2, "int8": 1}


class Choice(NamedTuple):
    share: str | float | None  # None freezes the layer
    gain: float
    size: float  # estimated bytes


FROZEN = Choice(None, 0, 0)
type Selection = tuple[tuple[str, Choice], ...]  # by layer name


def list_choices(parameters: list[ParameterScores], info: TrainingInfo) -> list[Choice]:
    """For the tensors of one layer."""
    state_count = 2 if info.optimizer.name != "sgd" else int(info.optimizer.momentum > 0)
    weight_bytes = word_bytes = WORD * (1 + state_count)
    if info.precision == "int8":  # An optimizer variable has 16 bits, and a batch needs an accumulator.
        extra_bytes = 2 * state_count + WORD * (info.batch_size > 1)
        weight_bytes, word_bytes = info.master_weight_bits // 8 + extra_bytes, WORD + extra_bytes
    biases = [parameter for parameter in parameters if parameter.input_size is None]
    bias_gain = (BIAS_DISCOUNT * sum(float(bias.scores.sum()) for bias in biases)) ** GAIN_EXPONENT
    bias_bytes = word_bytes * sum(bias.size for bias in biases)
    choices: dict[float, Choice] = {bias_bytes: Choice(BIAS, bias_gain, bias_bytes)} if biases else {}
    for fraction in FRACTIONS if len(biases) < len(parameters) else ():
        score, size = 0.0, float(bias_bytes)
        for _, weight_count, scores, input_size in parameters:
            if input_size is not None:
                count = count_trained_channels(fraction, len(scores))
                score += float(scores[:count].sum())
                size += (
                    (weight_count * weight_bytes + input_size * ACTIVATION_BYTES[info.precision]) * count / len(scores)
                )
        choices[size] = Choice(fraction, bias_gain + score**GAIN_EXPONENT, size)  # Equal ones keep the last fraction.
    return list(choices.values())


def fill_knapsack(choices: dict[str, list[Choice]], output_layers: set[str], byte_limit: float) -> Selection:
    """Takes the upgrade with the most gain per byte until none fits. Output layers come first."""
    selected = dict.fromkeys(choices, FROZEN)
    while upgrades := [
        ((name in output_layers, (choice.gain - current.gain) / (choice.size - current.size)), name, choice)
        for name, current in selected.items()
        for choice in choices[name]
        if 0 < choice.size - current.size <= byte_limit
    ]:
        _, name, choice = max(upgrades, key=lambda upgrade: upgrade[0])
        byte_limit -= choice.size - selected[name].size
        selected[name] = choice
    return tuple((name, choice) for name, choice in selected.items() if choice.share)


def sum_gains(selection: Selection, output_layers: set[str]) -> tuple[float, float]:
    """Returns the gain of the output layers, which has priority, and that of the others."""
    outputs, others = (sum(c.gain for name, c in selection if (name in output_layers) == b) for b in (True, False))
    return outputs, others


def convert_selection(selection: Selection) -> UpdateScheme:
    return {name: choice.share for name, choice in selection if choice.share}


class SchemeSearch:
    def __init__(self, network: Network, info: TrainingInfo, options: Options, constraints: MemoryConstraints) -> None:
        message = "`update_scheme=auto` selects a scheme for a budget: give `ram` a size, or give `board`"
        require(constraints.budget is not None or constraints.board, message)
        self.network, self.options, self.constraints = network, options, constraints
        self.info = replace(info, update_scheme=None)
        self.does_fit = cache(self.try_selection)

    def try_selection(self, selection: Selection) -> bool:
        try:
            info = replace(self.info, update_scheme=convert_selection(selection))
            return self.constraints.try_compile(Compiler(self.network, info, self.options)) is not None
        except MicroError:  # such as a layer that cannot be split, or has no form in this precision
            return False

    def select_scheme(self, x: SampleData, y: SampleData) -> UpdateScheme:
        """If no scheme fits, returns the smallest, for which `prepare` then says what would fit."""
        optimizer = replace(self.info.optimizer, schedule=None)
        info = replace(self.info, precision="float32", master_weight_bits=16)
        info = replace(info, batch_size=MAX_BATCH_SIZE, optimizer=optimizer, store=0)
        compiler = Compiler(self.network, info, Options(self.options.biases, store_gradients=True))
        samples = Samples(compiler.compile(None), x, y)
        samples.check_values()
        scores, layers = measure_scores(compiler, samples), find_layers(compiler.fused)
        by_layer = {layer.name: [each for each in scores if each.layer == layer.name] for layer in layers}
        choices = {name: list_choices(parameters, self.info) for name, parameters in by_layer.items() if parameters}
        new_head = find_new_head_weights(compiler.fused)
        choices |= {layer.name: choices[layer.name][-1:] for layer in layers if layer.tensors & new_head}
        output_layers = {layer.name for layer in find_output_layers(compiler.fused, layers)}
        return convert_selection(self.search_selections(choices, output_layers))

    def search_selections(self, choices: dict[str, list[Choice]], output_layers: set[str]) -> Selection:
        names, whole = list(choices), tuple((name, listed[-1]) for name, listed in choices.items())
        if self.does_fit(whole):
            return whole
        best = tuple((name, choices[name][0]) for name in names if name in output_layers or name == names[-1])
        least, most = (sum(choice.size for _, choice in selection) for selection in (best, whole))
        limits = [least * LIMIT_RATIO**step for step in range(math.ceil(math.log(most / least, LIMIT_RATIO)) + 2)]
        for first in reversed(range(len(names))):
            eligible = {name: choices[name] for name in names if name in output_layers or name in names[first:]}
            best = self.improve_selection(best, eligible, output_layers, limits)
        return best

    def improve_selection(
        self, best: Selection, choices: dict[str, list[Choice]], output_layers: set[str], limits: list[float]
    ) -> Selection:
        """Returns the largest proposal that fits, if it beats `best`."""

        @cache
        def propose(index: int) -> Selection:
            return fill_knapsack(choices, output_layers, limits[index])

        def fits(index: int) -> bool:
            return index < len(limits) and self.does_fit(propose(index))

        output_gain, other_gain = sum_gains(best, output_layers)
        indices, step, threshold = range(len(limits)), 2, (output_gain, MIN_GAIN_RATIO * other_gain)
        low = bisect_left(indices, True, key=lambda index: sum_gains(propose(index), output_layers) > threshold)
        if not fits(low):
            return best
        while fits(low + step):
            low, step = low + step, 2 * step
        stop = bisect_left(range(low + step), True, low + 1, key=lambda index: not fits(index))
        return max(best, propose(stop - 1), key=lambda selection: sum_gains(selection, output_layers))
