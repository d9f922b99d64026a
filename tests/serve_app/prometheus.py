"""Reading the text of `/metrics`."""

from prometheus_client.parser import text_string_to_metric_families


def samples(text):
    """Values by name, with any labels but the model's after it."""
    return {
        " ".join([sample.name, *(value for key, value in sample.labels.items() if key != "model_name")]): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
