package mcp

func (s *server) tools() []tool {
	return []tool{
		newTool("sandbox_create", openWorld, s.create,
			"Create a running sandbox from an image or a snapshot. The built-in image has a POSIX shell and BusyBox."),
		newTool("sandbox_list", readOnly, s.list,
			"List the sandboxes and snapshots."),
		newTool("sandbox_exec", destructive|openWorld, s.exec,
			"Run a shell command in a sandbox. What it installs or writes stays, and so do servers started with "+
				"detach. A command that fails is not an error: see exit_code."),
		newTool("sandbox_read_file", readOnly, s.readFile,
			"Read a file in a sandbox. If the result is truncated, call again with next_offset."),
		newTool("sandbox_write_file", destructive, s.writeFile,
			"Write a file in a sandbox. It replaces the whole file, and creates the parent folders."),
		newTool("sandbox_diff", readOnly, s.diff,
			"List what has changed in a sandbox's /workspace since it was created. It can also return a patch."),
		newTool("sandbox_apply", destructive, s.apply,
			"Write a sandbox's changes to a folder on the host. The server must have been given that folder. "+
				"If one of the files has changed on the host too, nothing is written."),
		newTool("sandbox_fork", 0, s.fork,
			"Make independent copies of a sandbox. Each has its memory, "+
				"running processes and disk, from the same instant."),
		newTool("sandbox_explore", destructive|openWorld, s.explore,
			"Try several variants at once, each in its own fork, and keep the best. A variant is a shell command, "+
				"with files to write first, such as a candidate fix. Branches come back best first: by score, and "+
				"then by speed. The winner stays as a new sandbox, the other branches are deleted, and the parent "+
				"is unchanged unless promote is set."),
		newTool("sandbox_checkpoint", 0, s.checkpoint,
			"Record a sandbox as it is now, to rewind to later. It takes milliseconds. A sandbox keeps its last 10."),
		newTool("sandbox_rewind", destructive, s.rewind,
			"Put a sandbox back to a checkpoint. All changes to its memory, processes and disk since then are lost."),
		newTool("sandbox_snapshot", 0, s.snapshot,
			"Store a sandbox under a name. The snapshot outlives it, and sandbox_create makes sandboxes from it."),
		newTool("sandbox_port", 0, s.port,
			"Publish a sandbox's TCP port on the host's loopback address, or list those that are published. "+
				"The server must have been given the host port."),
		newTool("sandbox_delete", destructive, s.delete,
			"Delete a sandbox, with its disk and checkpoints. Its forks and snapshots are not affected."),
	}
}
