"""Recording a run as a trace, and finding the first difference between two traces."""
