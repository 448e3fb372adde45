"""`tilewire run`: a script as it is, with stand-ins for whatever this machine lacks.

`launch` starts the script with `startup` on its path. Through that, each Python process of the run watches
its imports, and installs the stand-ins once it has loaded torch. Importing this package changes nothing.
"""
