import string


def lowercase(sample):
    """The share of the response that is lowercase letters and spaces."""
    allowed = string.ascii_lowercase + " "
    return sum(character in allowed for character in sample.response) / max(len(sample.response), 1)
