"""Runs PTX on a CPU and checks its synchronization. The executor is the C++ under core/."""
