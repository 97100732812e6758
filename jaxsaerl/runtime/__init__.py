"""The machine: devices, processes, memory and compilation."""
