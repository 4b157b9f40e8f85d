"""It names no settings, so that the tests must give them."""

import sys

from django.core.management import execute_from_command_line

execute_from_command_line(sys.argv)
