"""Moving weights between frameworks. Between them, weights have PyTorch's names and layout."""
