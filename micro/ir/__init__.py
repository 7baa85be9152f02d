"""The intermediate representations: a graph of nodes over typed values, kernel calls, and the final program."""
