"""The local and pool executors: leases on this machine's devices, and a dispatcher that outlives the command."""
