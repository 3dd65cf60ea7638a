"""The torch modules behind the recipes in `stages.pde.models`. Each maps `(batch, channel, *grid)` to the like."""
