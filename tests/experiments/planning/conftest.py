from command_line import fl_dp  # noqa: F401
