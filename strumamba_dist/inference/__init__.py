"""Exported models, ready for users' clouds. Nothing here imports Ray, DeepSpeed or MLflow."""
