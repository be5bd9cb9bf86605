//! The rules for the shape of the source that no lint can express. `docs/architecture.md` and
//! `docs/contributing.md` give their reasons.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use syn::{
    Expr, ExprAssign, Item, ItemMod, ItemUse, Local, Pat, UseTree,
    visit::{self, Visit},
};

/// Each folder's modules, in an order in which a module uses only those before it.
const LAYERS: [(&str, &[&str]); 4] = [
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
            "diagnose",
            "record",
            "engine",
            "history",
            "probe",
            "testing",
        ],
    ),
    ("agent/src", &["protocol", "render", "replay", "client", "daemon", "cli", "fuzz", "tests"]),
    (
        "agent/src/client",
        &["remote", "ephemeral", "fleet", "config", "aws", "resolve", "post_mortem"],
    ),
    (
        "agent/src/daemon",
        &[
            "options", "node", "metrics", "hub", "cluster", "capture", "archive", "audit", "probe",
            "serve",
        ],
    ),
];

/// These modules may use `protocol`, but none of each other.
const PEERS: [&str; 4] = ["render", "replay", "client", "daemon"];

/// Files that are compiled only for tests, although no attribute in them says so.
const TEST_FILES: [&str; 6] =
    ["coverage.rs", "environments.rs", "matching.rs", "simulation.rs", "tests.rs", "verdicts.rs"];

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

fn all_sources() -> Vec<(PathBuf, syn::File)> {
    ["agent", "common", "ebpf", "fuzz", "xtask"].into_iter().flat_map(sources).collect()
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
            let is_test =
                path.starts_with("agent/core") && TEST_FILES.iter().any(|it| path.ends_with(it));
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

/// Collects the names of the types that a file defines.
#[derive(Default)]
struct Definitions(Vec<String>);

impl Visit<'_> for Definitions {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Enum(item) => self.0.push(item.ident.to_string()),
            Item::Struct(item) => self.0.push(item.ident.to_string()),
            Item::Trait(item) => self.0.push(item.ident.to_string()),
            Item::Type(item) => self.0.push(item.ident.to_string()),
            _ => {}
        }
        visit::visit_item(self, item);
    }
}

#[test]
fn each_type_name_has_one_meaning() {
    let mut places = BTreeMap::<_, Vec<_>>::new();
    for (path, file) in all_sources() {
        let mut definitions = Definitions::default();
        definitions.visit_file(&file);
        for name in definitions.0 {
            places.entry(name).or_default().push(path.clone());
        }
    }
    assert!(places.contains_key("Journey"));
    places.retain(|_, paths| paths.len() > 1);
    assert!(places.is_empty(), "{places:#?}");
}

/// Counts the statements that bind several names to values which are written out beside them.
#[derive(Default)]
struct CrowdedStatements(usize);

fn is_written_out(value: &Expr) -> bool {
    match value {
        Expr::Tuple(_) | Expr::Array(_) => true,
        Expr::MethodCall(call) => call.method == "map" && is_written_out(&call.receiver),
        Expr::Call(call) => {
            matches!(&*call.func, Expr::Path(it) if it.path.segments[0].ident == "Default")
        }
        _ => false,
    }
}

impl Visit<'_> for CrowdedStatements {
    fn visit_local(&mut self, local: &Local) {
        let pattern = if let Pat::Type(typed) = &local.pat { &*typed.pat } else { &local.pat };
        // With an `else`, the statement is a test of several values, which reads well enough.
        let value = local.init.as_ref().filter(|init| init.diverge.is_none());
        let binds_several = matches!(pattern, Pat::Tuple(_) | Pat::Slice(_));
        self.0 +=
            usize::from(binds_several && value.is_some_and(|init| is_written_out(&init.expr)));
        visit::visit_local(self, local);
    }

    fn visit_expr_assign(&mut self, assignment: &ExprAssign) {
        let binds_several = matches!(*assignment.left, Expr::Tuple(_) | Expr::Array(_));
        self.0 += usize::from(binds_several && is_written_out(&assignment.right));
        visit::visit_expr_assign(self, assignment);
    }
}

#[test]
fn each_statement_makes_one_binding() {
    let crowded_in = |file: &syn::File| {
        let mut statements = CrowdedStatements::default();
        statements.visit_file(file);
        statements.0
    };
    let example = "fn f() { let (a, b) = (1, 2); [a, b] = [3, 4].map(g); let (c, d) = h(); }";
    assert_eq!(crowded_in(&syn::parse_file(example).unwrap()), 2);

    let crowded = all_sources().into_iter().filter(|(_, file)| crowded_in(file) > 0);
    let paths: Vec<_> = crowded.map(|(path, _)| path).collect();
    assert!(paths.is_empty(), "{paths:#?}");
}
