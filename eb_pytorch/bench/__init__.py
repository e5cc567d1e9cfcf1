"""Time a torch on fixed workloads, alone or in turns with another."""
