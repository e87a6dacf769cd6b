"""The manual's links lead somewhere, and its reference is complete."""

import re
import unittest

from pages import LIBRARY, PAGES, ROOT, sources

REFERENCE = (ROOT / "docs/reference.md").read_text()


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


class Manual(unittest.TestCase):
    def test_links_lead_to_files_and_headings(self):
        for page in PAGES:
            for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
                with self.subTest(page=page.name, link=f"{path}#{anchor}"):
                    target = page.parent / path if path else page
                    self.assertTrue(target.exists())
                    if anchor:
                        self.assertIn(anchor, anchors(target))

    def test_the_readme_lists_every_page(self):
        readme, *others = PAGES
        text = readme.read_text()
        self.assertEqual([page.name for page in others if f"(docs/{page.name})" not in text], [])

    def test_the_reference_has_exactly_the_variables_of_the_sources(self):
        used = set(re.findall(r'"(LOCKSTEP_[A-Z_]*[A-Z])[="]', "".join(sources(*LIBRARY))))
        self.assertEqual(set(re.findall(r"`(LOCKSTEP_[A-Z_]+)`", REFERENCE)), used)

    def test_the_reference_has_every_public_header(self):
        headers = re.findall(r"<lockstep/(.*)>", (ROOT / "lockstep.h").read_text())
        self.assertEqual([header for header in headers if f"(../{header})" not in REFERENCE], [])


if __name__ == "__main__":
    unittest.main()
