"""The typed contracts between polymp's core and a backend.

A backend implements the abstract methods. A method with a body here is either composed from those,
or an optional shortcut that declines by default. Nothing here knows a framework.
"""
