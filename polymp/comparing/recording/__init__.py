"""Recording a run as a trace."""
