"""Running a command, and reading the pages that it writes."""

from html.parser import HTMLParser

from typer.testing import CliRunner

from hypermix_fast.cli import app


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def values(self, attribute):
        return [attrs[attribute] for _, attrs in self.tags if attribute in attrs]


def run(*args):
    return CliRunner().invoke(app, list(map(str, args)))
