"""Using a trained model: labelled predictions in physical units, and what a metric is."""
