"""Programs: a block's tensor operations as plain data, and ways to run and to read one."""
