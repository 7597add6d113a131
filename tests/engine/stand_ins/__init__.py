"""The frameworks on the simulated card, so that the paths which only a GPU takes run here.

Each has the few names that its adapter uses, and orders no more than the real one does. Unlike
NumPy on `sim`, whose kernels the host plays at once, their kernels are queued. They are all copies,
so the simulator's clocks see every access, and a missing wait is a race on any schedule.
"""
