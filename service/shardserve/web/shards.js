// The Shards tab: the dataset's files, and any damage in them.

import { badge, h, loadInto, table } from "./dom.js";
import { byteSize, counted, grouped } from "./format.js";
import { href } from "./route.js";

export function shardsTab(source) {
  const { name, damage, damage_count, fingerprint } = source.info;
  const element = h("div.stack");

  const shardRow = (shard) =>
    h(
      "tr",
      h("th.mono", shard.name, " ", shard.damage_count > 0 && badge("damaged", "damaged")),
      h("td.number", grouped(shard.records)),
      h("td.number", shard.records > 0 && h("a", { href: href({ dataset: name, offset: shard.first_index }) }, grouped(shard.first_index))),
      h("td.number", byteSize(shard.bytes)),
      h("td.faint", shard.compression),
    );
  const damageRow = ({ shard, record, offset, size, problem }) =>
    h("tr", h("th.mono", shard), [record, offset, size].map((number) => h("td.number", grouped(number))), h("td", problem));

  loadInto(element, async () => [
    damage_count > 0 && [
      h("b", `Damage in ${counted(damage_count, "place")}`, damage.length < damage_count && `; the first ${damage.length}`),
      table(["Shard", "#Record", "#Byte offset", "#Bytes lost", "Problem"], damage.map(damageRow)),
    ],
    table(["Shard", "#Records", "#First index", "#Size", "Compression"], (await source.get("shards")).shards.map(shardRow)),
    h("p.faint", "Fingerprint ", h("code", fingerprint)),
  ]);
  return { element };
}
