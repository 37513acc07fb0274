"""The console's parts, found as a person finds them: by role and name."""

PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}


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


def tile(page, path):
    bench, name = path.split("/")
    return group(page, bench).get_by_role("link", name=name)


def apply(page, **settings):
    """Sends settings from a device's page. A flag is chosen, and anything else is typed."""
    for name, value in settings.items():
        entry = field(form(page, "Settings"), name)
        if isinstance(value, bool):
            entry.select_option(label=str(value).lower())
        else:
            entry.fill(str(value))
    button(page, "Apply").click()


def start_long_dose(page):
    dose = form(page, "Pump fluid")
    field(dose, "volume").fill("1000")
    field(dose, "flow_rate").fill("2")
    field(dose, "direction").select_option(label="forward")
    button(dose, "Run").click()
    button(dose, "Cancel").wait_for()
    return dose
