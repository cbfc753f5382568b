"""Reads a server's metrics and its usage rows as an operator's tools would."""

from prometheus_client.parser import text_string_to_metric_families


def samples(text):
    """Each sample's value, by its name after `kvgrove_` and the values of its labels."""
    return {
        (sample.name.removeprefix("kvgrove_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def scrape(admin):
    return samples(admin.get("/metrics").raise_for_status().text)


def usage_rows(admin, **query):
    rows, page = [], {"has_more": True, "next_cursor": ""}
    while page["has_more"]:
        params = {"limit": 1000, **query, "cursor": page["next_cursor"]}
        page = admin.get("/admin/usage/requests", params=params).raise_for_status().json()
        rows += page["data"]
    return rows


def forward_tokens(usage):
    """What a row or a sum says went through the model."""
    ran = usage["computed_tokens"] + usage["output_tokens"] + usage["overhead_tokens"]
    return ran - usage["sampled_choices"]
