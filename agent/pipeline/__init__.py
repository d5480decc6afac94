"""The pipeline from received instances to delivered results. Its steps never import each other."""
