"""A radiance field, trained by a loop that does its own backward and step."""

import torch
import views
from torch.utils.data import DataLoader

import runner


def psnr(image, truth):
    return -10 * (image - truth).square().mean().log10()


def main(run, cfg):
    seen, held_out = views.split(views.read(cfg.data), cfg.held_out)
    field = runner.instantiate(cfg.field, box=cfg.box)
    groups = [{"params": [field.tables], "lr": cfg.lr.tables}, {"params": field.mlps.parameters(), "lr": cfg.lr.mlps}]
    opt = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-15, fused=True)
    decay = torch.optim.lr_scheduler.ExponentialLR(opt, cfg.decay)
    tiles = views.Tiles(seen, cfg)
    errors = views.ErrorMap(len(tiles))
    run.keep(field=field, opt=opt, decay=decay, errors=errors)
    render = run.parallel(field)

    def picture(rays):
        return torch.stack([field(row[:, :3], row[:, 3:6])[0] for row in rays.to(run.device)])

    def scores(batch):
        pairs = [
            (psnr(picture(rays), rays[..., 6:]), psnr(nearest, rays[..., 6:]))
            for rays, nearest in zip(*batch, strict=True)
        ]
        return dict(zip(("psnr", "nearest_view_psnr"), torch.tensor(pairs).mean(0), strict=True))

    def with_nearest(view):
        nearest = min(seen, key=lambda other: other.origin.dist(view.origin))
        return view.rays(cfg.score_shrink), nearest.rays(cfg.score_shrink)[..., 6:]

    @torch.no_grad()
    def preview():
        rays = held_out["val"][0].rays(cfg.score_shrink)
        run.log(view=runner.Image(torch.cat([picture(rays).cpu(), rays[..., 6:]], 1)))

    run.validate("val", list(map(with_nearest, held_out["val"])), scores)
    run.test("test", list(map(with_nearest, held_out["test"])), scores)
    run.every("7ep", preview)
    for _ in run.epochs():
        for rays, numbers in run.batches(DataLoader(tiles, sampler=errors)):
            origins, directions, truth = rays.flatten(0, 1).split(3, 1)
            colours, opacity = render(origins, directions)
            error = (colours - truth).square().view(len(rays), -1).mean(1)
            opt.zero_grad()
            (error.mean() + cfg.opacity_weight * opacity.mean()).backward()
            opt.step()
            errors.note(run.gather(numbers), run.gather(error.detach()))
            run.log(loss=error.mean())
        decay.step()
        errors.refresh()
        field.prune()
        run.log(occupied=field.occupied.float().mean())
