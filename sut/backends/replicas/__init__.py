"""Copies of any SUT, each in its own process on its own cards and cores, fed by one LoadGen.

The process where LoadGen runs is the driver. A node agent on each machine starts that machine's replicas,
and each replica then connects to the driver.
"""
