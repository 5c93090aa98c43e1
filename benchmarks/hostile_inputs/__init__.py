"""The parts of `hostile.py`: its cases, its client, and the observer of the server's health."""
