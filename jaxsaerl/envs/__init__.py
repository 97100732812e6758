"""Simulators behind one interface. Each is imported only when it is asked for."""
