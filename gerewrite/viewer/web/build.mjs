// Bundles the script and the style into ../static, with the licences of what went in. --check only compares.
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { build } from "esbuild";

const { outputFiles, metafile } = await build({
  entryPoints: [
    { in: "src/main.ts", out: "viewer" },
    { in: "src/main.css", out: "viewer" },
  ],
  outdir: "../static",
  bundle: true,
  minify: true,
  metafile: true,
  write: false,
  legalComments: "none",
  target: "es2022",
});

const bundled = Object.values(metafile.outputs).flatMap((output) =>
  Object.entries(output.inputs).flatMap(([path, input]) => (input.bytesInOutput ? [path] : [])),
);
const used = bundled.flatMap((path) => path.match(/^node_modules\/((?:@[^/]+\/)?[^/]+)/)?.[1] ?? []);
// Dagre ships with graphlib built in.
const licences = [...new Set([...used, "@dagrejs/graphlib"])].sort().map((name) => {
  const file = readdirSync(`node_modules/${name}`).find((each) => /^licen[cs]e/i.test(each));
  return `${name}\n\n${readFileSync(`node_modules/${name}/${file}`, "utf8").replaceAll("\r", "").trim()}\n`;
});

for (const { path, text } of [...outputFiles, { path: "../static/LICENSES.txt", text: licences.join("\n\n") }]) {
  if (!process.argv.includes("--check")) {
    writeFileSync(path, text);
  } else if (readFileSync(path, "utf8") !== text) {
    console.error(`${path} is out of date; run make viewer`);
    process.exitCode = 1;
  }
}
