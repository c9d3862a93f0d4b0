package cli

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/client"
)

func (a *app) imageCommand() *cobra.Command {
	pull := a.remote("pull REF", "Fetch an image and convert it for sandboxes", a.pullImage)
	pull.Long = `Fetch an image and convert it for sandboxes. Other commands do so when they first need one;
pull also asks the registry whether a known tag has moved.

REF is ` + imageForms + `.
Logins come from Docker's configuration and credential helpers.`
	ls := a.remote("ls", "List stored images", a.listImages)
	rm := a.removal("rm REF...", "Remove images that no sandbox uses", (*client.Client).RemoveImage)
	return group("image", "Fetch, list and remove images", pull, ls, completing(rm, imageNames))
}

func (a *app) pullImage(ctx context.Context, c *client.Client, args []string) error {
	bars := a.transfers()
	image, err := c.PullImage(ctx, args[0], bars.registry())
	bars.close()
	if err != nil {
		return err
	}
	return a.print(image, line("pulled %s (%s, %s)", args[0], shortDigest(image.Digest), size(image.Size)))
}

func (a *app) listImages(ctx context.Context, c *client.Client, _ []string) error {
	images, err := c.Images(ctx)
	if err != nil {
		return err
	}
	rows := table{{"REF", "DIGEST", "SIZE", "STORED"}}
	for _, image := range images {
		refs := image.Refs
		if len(refs) == 0 {
			refs = []string{"-"}
		}
		for _, ref := range refs {
			rows.add(ref, shortDigest(image.Digest), size(image.Size), age(image.Created))
		}
	}
	return a.print(list(images), rows.String())
}
