"""Paddle's saved inference models: `inference.json` and `inference.pdiparams`."""
