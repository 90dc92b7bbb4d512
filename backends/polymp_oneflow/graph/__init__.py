"""The engine that trains through `nn.Graph`."""
