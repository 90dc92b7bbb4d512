"""Recording a run as a trace, and finding where two traces part."""
