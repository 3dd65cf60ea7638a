"""Helpers of the stages that run a trained model."""
