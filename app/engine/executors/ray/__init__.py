"""`--executor ray`: one model's ranks on the nodes of a Ray cluster."""
