"""The console's parts, found as a person finds them: by role and name."""


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def button(place, name):
    return place.get_by_role("button", name=name, exact=True)


def form(place, name):
    return place.get_by_role("form", name=name, exact=True)


def field(place, label):
    return place.get_by_label(label, exact=True)


def group(page, name):
    """A bench of the overview, or a reading of a device."""
    return page.get_by_role("group", name=name, exact=True)


def headline(page):
    return page.get_by_role("heading", level=1)


def go(page, tab):
    page.get_by_role("navigation").get_by_role("link", name=tab).click()
