//! Checks that modules import only from the layers below them, as `docs/architecture.md` lists those.

use std::{
    fs,
    path::{Path, PathBuf},
};

use syn::{
    ItemMod, ItemUse, UseTree,
    visit::{self, Visit},
};

/// Each folder's modules, in an order in which a module uses only those before it.
const LAYERS: [(&str, &[&str]); 6] = [
    (
        "agent/core/src",
        &[
            "time",
            "phrases",
            "versions",
            "health",
            "wire",
            "facts",
            "correlate",
            "observe",
            "record",
            "counts",
            "engine",
            "history",
            "probe",
            "testing",
        ],
    ),
    (
        "agent/core/src/observe",
        &[
            "verdict",
            "lookups",
            "memory",
            "cases",
            "impact",
            "rules",
            "observation",
            "links",
            "tracker",
        ],
    ),
    (
        "agent/diagnose/src",
        &[
            "model",
            "reader",
            "services",
            "survey",
            "signals",
            "loss",
            "weight",
            "cluster_dns",
            "case",
            "causes",
            "analysis",
            "incidents",
            "changes",
            "outages",
            "findings",
            "investigate",
            "risks",
            "answers",
            "redact",
            "tests",
        ],
    ),
    (
        "agent/src",
        &[
            "kubernetes",
            "flags",
            "api",
            "render",
            "replay",
            "gather",
            "daemon",
            "saved",
            "cli",
            "fuzz",
            "tests",
        ],
    ),
    (
        "agent/src/gather",
        &[
            "progress",
            "remote",
            "ephemeral",
            "agents",
            "ask",
            "objects",
            "files",
            "missing_agents",
            "changes",
            "prometheus",
            "aws",
        ],
    ),
    (
        "agent/src/daemon",
        &[
            "options",
            "node",
            "firewall",
            "metrics",
            "query_log",
            "hub",
            "cluster",
            "capture",
            "changes",
            "archive",
            "audit",
            "probe",
            "serve",
        ],
    ),
];
/// These modules may use `api`, but none of each other.
const PEERS: [&str; 4] = ["render", "replay", "gather", "daemon"];

/// The core's files that are compiled only for tests, besides those whose names end in `tests.rs`.
const TEST_FILES: [&str; 2] = ["matching.rs", "simulation.rs"];

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Every Rust file under `folder`, with its path from the root of the repository.
fn sources(folder: &str) -> Vec<(PathBuf, syn::File)> {
    let mut files = Vec::new();
    for entry in fs::read_dir(root().join(folder)).unwrap() {
        let path = Path::new(folder).join(entry.unwrap().file_name());
        if root().join(&path).is_dir() {
            files.extend(sources(path.to_str().unwrap()));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let file = syn::parse_file(&fs::read_to_string(root().join(&path)).unwrap()).unwrap();
            files.push((path, file));
        }
    }
    files
}

/// Collects the paths that a file mentions outside its tests.
#[derive(Default)]
struct Mentions(Vec<Vec<String>>);

impl Mentions {
    fn add_tree(&mut self, mut prefix: Vec<String>, tree: &UseTree) {
        match tree {
            UseTree::Path(path) => {
                prefix.push(path.ident.to_string());
                return self.add_tree(prefix, &path.tree);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|item| self.add_tree(prefix.clone(), item));
            }
            UseTree::Name(name) => prefix.push(name.ident.to_string()),
            UseTree::Rename(rename) => prefix.push(rename.ident.to_string()),
            UseTree::Glob(_) => {}
        }
        self.0.push(prefix);
    }
}

impl Visit<'_> for Mentions {
    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add_tree(Vec::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.0.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_item_mod(&mut self, module: &ItemMod) {
        if module.ident != "tests" {
            visit::visit_item_mod(self, module);
        }
    }
}

/// The place in the repository that a path in `file` leads to, if it begins with `crate` or `super`.
fn resolve(file: &Path, mention: &[String]) -> Option<PathBuf> {
    let mut place =
        if file.ends_with("mod.rs") { file.parent()?.into() } else { file.with_extension("") };
    match mention.first()?.as_str() {
        "crate" => place = file.ancestors().find(|folder| folder.ends_with("src"))?.into(),
        "super" => _ = place.pop(),
        _ => return None,
    }
    for segment in &mention[1..] {
        if segment == "super" {
            place.pop();
        } else {
            place.push(segment);
        }
    }
    Some(place)
}

#[test]
fn modules_use_only_the_layers_below_them() {
    let mut offences = Vec::new();
    let mut checked = 0;
    for (folder, layers) in LAYERS {
        let module_of = |path: &Path| {
            let first = path.strip_prefix(folder).ok()?.iter().next()?;
            Some(Path::new(first).file_stem()?.to_str()?.to_owned())
        };
        let layer_of = |module: &str| layers.iter().position(|layer| *layer == module);
        for (path, file) in sources(folder) {
            let user = module_of(&path).unwrap();
            let is_test = path.to_string_lossy().ends_with("tests.rs")
                || (path.starts_with("agent/core")
                    && TEST_FILES.iter().any(|it| path.ends_with(it)));
            if ["lib", "main", "mod"].contains(&user.as_str()) || is_test {
                continue;
            }
            let own_layer = layer_of(&user).unwrap_or_else(|| panic!("{user} is not in LAYERS"));
            let mut mentions = Mentions::default();
            mentions.visit_file(&file);
            for used in mentions.0.iter().filter_map(|it| module_of(&resolve(&path, it)?)) {
                checked += 1;
                let are_peers = PEERS.contains(&user.as_str()) && PEERS.contains(&used.as_str());
                if layer_of(&used) > Some(own_layer) || (are_peers && used != user) {
                    offences.push(format!("{} uses {used}", path.display()));
                }
            }
        }
    }
    assert!(checked > 500, "only {checked} imports were found");
    assert!(offences.is_empty(), "{offences:#?}");
}
