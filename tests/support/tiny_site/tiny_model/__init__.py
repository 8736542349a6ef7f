"""A second model, as another distribution would bring one. Each of its layers gates a row by a weight."""
