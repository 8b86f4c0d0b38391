"""What the rules reason with: facts about ops, the dataflow, axes and elements. Nothing here makes a finding."""
