"""Moving a whole model between frameworks, as a program over `polymp.ops` and `polymp.nn`."""
