"""The widgets of the viewer's control panel."""

from collections.abc import Sequence

import viser

WHOLE_SCAN = "whole scan"
NO_EPISODE = "none"
ALL_OUTCOMES = "all"
ANY_FAILURE = "any failure"
FROM_ABOVE = "from above"
FROM_INSIDE = "from inside"


class ControlPanel:
    """The widgets of one client, without callbacks.

    Args:
        gui: The client's GUI.
        scans: The options of the Scan dropdown.
        has_trajectories: Whether to show the controls that replay episodes.
    """

    def __init__(self, gui: viser.GuiApi, scans: Sequence[str], has_trajectories: bool) -> None:
        self.scan = gui.add_dropdown("Scan", scans)
        self.viewpoint = gui.add_dropdown("Viewpoint", [WHOLE_SCAN])
        self.view = gui.add_dropdown("View", [FROM_ABOVE, FROM_INSIDE])
        self.colour = gui.add_dropdown("Colour", ["photo", "instance", "object", "query"])
        self.cut_height = gui.add_slider("Cut at z, m", 0.0, 1.0, 0.1, 1.0)
        with gui.add_form(None) as self.query_form:
            self.query = gui.add_text("Query", "")
            self.find_button = gui.add_button("Find")
        self.match_group = gui.add_folder("Matches", visible=False)
        self.match_buttons: list[viser.GuiButtonHandle] = []
        self.status = gui.add_html("")
        with gui.add_folder("Trajectory", visible=has_trajectories):
            self.outcome = gui.add_dropdown("Outcome", [ALL_OUTCOMES])
            self.episode = gui.add_dropdown("Episode", [NO_EPISODE])
            self.step = gui.add_slider("Step", 0, 1, 1, 0)
            self.play = gui.add_checkbox("Play", False)
            self.caption = gui.add_html("")
