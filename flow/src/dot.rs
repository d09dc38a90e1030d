//! A workflow in Graphviz's language.

use std::fmt::Write;

use xce_model::text::printable;

use crate::workflow::Workflow;

/// Renders the graph. An edge is dashed if it stands only for an `after`, and for no file. A box is
/// dashed if it stands for steps that are not yet known.
pub fn render(workflow: &Workflow) -> String {
    let mut dot = format!("digraph {} {{\n", quoted(&workflow.project.name));
    dot += "  rankdir=LR;\n  node [shape=box, style=rounded];\n";
    for step in workflow.order.iter().map(|&position| &workflow.steps[position]) {
        let name = quoted(&step.name);
        let style =
            if step.pending_outputs().is_some() { " [style=\"rounded,dashed\"]" } else { "" };
        let _ = writeln!(dot, "  {name}{style};");
        let after =
            step.after.iter().flat_map(|it| workflow.names.get(&it.text).unwrap_or_default());
        let mut only_after: std::collections::HashSet<_> = after.copied().collect();
        for origin in step.inputs.iter().filter_map(|input| input.origin) {
            only_after.remove(&origin.step);
        }
        for need in &step.needs {
            let style = if only_after.contains(need) { " [style=dashed]" } else { "" };
            let _ = writeln!(dot, "  {} -> {name}{style};", quoted(&workflow.steps[*need].name));
        }
    }
    dot + "}\n"
}

fn quoted(name: &str) -> String {
    format!("\"{}\"", printable(name).replace('\\', r"\\").replace('"', "\\\""))
}
