"""measurements.json, which MLCommons asks for beside each submitted result."""

from dataclasses import dataclass

MEASUREMENTS_FILE = "measurements.json"


@dataclass(frozen=True, kw_only=True)
class Measurements:
    input_data_types: str
    retraining: str
    starting_weights_filename: str
    weight_data_types: str
    weight_transformations: str
