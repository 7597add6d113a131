"""The devices, their movers and their pools of host memory."""
