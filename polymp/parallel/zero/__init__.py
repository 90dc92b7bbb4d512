"""Where the eager engine keeps weights and gradients, for each ZeRO stage.

Stage 1 shards the optimizer's state over the data ranks, 2 the gradients as well, and 3 the
weights too. Stage 0 shards nothing.
"""
