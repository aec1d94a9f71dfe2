"""Running a trained model: loading, prediction, evaluation and export."""
