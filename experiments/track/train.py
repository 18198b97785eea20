"""Following a person through occlusion, from the first few boxes of a clip."""

import pets
import PIL.Image
import PIL.ImageDraw
import torch
from torch.nn import functional as F

import runner


def main(run, cfg):
    clip = cfg.clip.to_dict()
    video, people = pets.read(cfg.data, clip.pop("shrink"))
    first, second = (int(share * len(video)) for share in cfg.split)
    train = pets.Clips(video, people, (0, first), paste=True, stride=1, flip=True, **clip)
    pasted, natural = (
        pets.Clips(video, people, (first, second), paste=paste, stride=4, **clip) for paste in (True, False)
    )
    later = slice(clip["given"], None)

    spotter, smoother = nets = [runner.instantiate(cfg[name].net) for name in ("spotter", "smoother")]
    opts = [
        runner.instantiate(cfg[name].opt, net.parameters())
        for name, net in zip(("spotter", "smoother"), nets, strict=True)
    ]
    run.keep(spotter=spotter, smoother=smoother, spot=opts[0], smooth=opts[1])

    def track(batch):
        return smoother(spotter(batch["crops"]).detach(), batch["guess"], batch["moves"])

    def spotting(batch):
        sightings, heat = spotter(batch["crops"], batch["truth"][..., :2])
        miss = F.smooth_l1_loss(sightings[..., :2], batch["truth"][..., :2], reduction="none").sum(2)
        return (
            heat
            + (miss * (1 - 0.7 * batch["hidden"])).mean()
            + F.binary_cross_entropy_with_logits(sightings[..., 4], batch["hidden"].float())
        )

    def smoothing(batch):
        miss = F.smooth_l1_loss(track(batch), batch["truth"], reduction="none", beta=0.5).sum(2)
        weights = 1 + (cfg.hidden_weight - 1) * run.progress * batch["hidden"]
        clips = run.gather((miss * weights)[:, later].mean(1))
        return clips.topk(max(1, round(cfg.hard_share * len(clips)))).values.mean()

    def scores(batch):
        hidden, values = batch["hidden"][:, later], {}
        for name, boxes in (("iou", track(batch)), ("baseline", batch["guess"])):
            overlaps = pets.iou(boxes, batch["truth"])[:, later]
            values |= {
                f"{name}_{kind}": (overlaps[mask].sum(), mask.sum())
                for kind, mask in (("hidden", hidden), ("visible", ~hidden))
            }
        return values

    @torch.no_grad()
    def film():
        batch = {key: value[None].to(run.device) for key, value in pasted[len(pasted) // 2].items()}
        boxes = torch.stack([batch["guess"], batch["truth"], track(batch)], 2)[0]
        run.log(
            clip=runner.Video(
                list(map(drawn, batch["crops"][0, :, :3], boxes)), 7, "guess red, truth white, ours green"
            )
        )

    run.validate("pasted", pasted, scores)
    run.validate("natural", natural, scores)
    for name, paste in (("test_pasted", True), ("test_natural", False)):
        run.test(name, pets.Clips(video, people, (second, len(video)), paste=paste, stride=1, **clip), scores)
    run.every("5ep", film)
    for batch in run.batches(train):
        for name, opt, loss in zip(("spotter", "smoother"), opts, (spotting, smoothing), strict=True):
            opt.param_groups[0]["lr"] = cfg[name].opt.lr * 0.3 ** sum(run.progress >= at for at in (0.4, 0.6, 0.8))
            run.update(opt, loss, batch)


def drawn(crop, boxes, zoom=4):
    size = crop.shape[-1]
    image = PIL.Image.fromarray((crop * 255).byte().permute(1, 2, 0).cpu().numpy()).resize((zoom * size, zoom * size))
    for box, colour in zip(boxes, ("red", "white", "lime"), strict=True):
        corners = torch.cat([box[:2] - box[2:] / 2, box[:2] + box[2:] / 2]) + size / 2
        PIL.ImageDraw.Draw(image).rectangle((zoom * corners).tolist(), outline=colour)
    return image
