"""The typed contracts between polymp's core and a backend. Nothing here has behaviour."""
