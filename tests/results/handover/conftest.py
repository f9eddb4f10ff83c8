from command_line import fl_dp as fl_dp
