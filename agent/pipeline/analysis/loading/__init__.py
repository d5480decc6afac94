"""Loads a study for `cadcore`: its best stack, its anatomy and its seeds."""
