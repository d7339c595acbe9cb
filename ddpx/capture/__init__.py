"""Records a step, and replays it where its Python can be skipped. It knows no back end."""

__replay_scope__ = "trusted"
