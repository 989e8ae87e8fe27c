"""The navigation environment: tasks, navigation graphs, the topological map, the simulator and the expert."""
